#!/usr/bin/env bash
# The GPU tests and benchmarks, offline, from a checkout that is not installed.
# Usage: bench/gpu.sh [OUTPUT_DIRECTORY [PART [ARGUMENTS]]]. Logs and results are written as they come, by default to bench/results.
#   all (the default)  the tests, while every benchmark case compiles; then the timings, in order of importance
#   tests [PYTEST ARGUMENTS]        the tests alone
#   operators [OPTIONS]             the timings alone; they resume an earlier run of this commit
#   scenes GATE_CAPTURE CAPTURE...  `refine` on each capture, then the capacity gate at `full` on the first
#   functions                       the other public functions
# Environment: TIME_LIMIT in seconds (540), COMMIT (git's), GATE_OPTIONS and QUALITY_OPTIONS for `scenes`.
set -uo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
output_directory=$(mkdir -p "${1:-$root/bench/results}" && cd "${1:-$root/bench/results}" && pwd)
commit=${COMMIT:-$(git -C "$root" describe --always --dirty 2> /dev/null || echo unknown)}
time_limit=${TIME_LIMIT:-540}
part=${2:-all}
arguments=("${@:3}")
[ "$part" = scenes ] && mapfile -t arguments < <(realpath "${arguments[@]}")

tree=$(mktemp -d)
trap 'rm -rf "$tree"' EXIT
cp -r "$root"/{evidence_transport,tests,bench,examples,docs,README.md,pyproject.toml} "$tree"
cp -r "$root"/{kernels,reference} "$tree/evidence_transport"  # where an install puts them
cd "$tree" || exit
export PYTHONPATH="$tree${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1
status=0
gpu_tests=(tests/{operators,refinement,compat,models,color,training/test_step.py})

run_logged() {  # log name, command
    [ $SECONDS -lt "$time_limit" ] || { echo "no time is left for $1" >&2; return 124; }
    timeout $((time_limit - SECONDS)) "${@:2}" 2>&1 | tee "$output_directory/$1.log"
}

run_tests() {  # timeout in seconds, pytest arguments. After SIGINT pytest still prints its summary.
    timeout --signal INT --kill-after 10 "$1" python -m pytest -v --tb=short --durations 20 -n auto --dist worksteal \
        -m "not compilation" "${@:2}" > "$output_directory/tests.log" 2>&1
}

time_operators() {
    python -m bench.baselines.extensions > "$output_directory/extensions.log" 2>&1 &
    run_logged operators python -m bench.operators --out "$output_directory" --commit "$commit" --resume \
        --minutes "$(((time_limit - SECONDS - 15) * 100 / 60))e-2" "$@"
}

case $part in
    all)
        exec {lock}> timing.lock && flock "$lock"  # the tests inherit the lock, and hold it until they exit
        run_tests $((time_limit * 7 / 10)) "${gpu_tests[@]}" &
        tests_pid=$!
        exec {lock}>&-
        time_operators --lock-file timing.lock "${arguments[@]}" || status=1
        wait $tests_pid || status=1
        tail -n 20 "$output_directory/tests.log" ;;
    tests)
        run_tests $((time_limit - 15)) "${arguments[@]:-${gpu_tests[@]}}" || status=1
        tail -n 20 "$output_directory/tests.log" ;;
    operators) time_operators "${arguments[@]}" || status=1 ;;
    scenes)
        # shellcheck disable=SC2086
        time_limit=$((time_limit * 3 / 10)) run_logged quality python -m bench.quality "${arguments[@]}" --no-empty --json "$output_directory/quality.json" \
            ${QUALITY_OPTIONS:-} || status=1
        # shellcheck disable=SC2086
        run_logged gate python -m evidence_transport gate "${arguments[0]}" --out "$output_directory/gate" --resume \
            --preset full --seeds 1 ${GATE_OPTIONS:-}
        [ $? -le 1 ] || status=1 ;;  # 1 is a verdict
    functions) run_logged functions python -m bench.functions --groups scenes rays colors || status=1 ;;
    *) echo "PART must be all, tests, operators, scenes or functions, not $part" >&2; status=2 ;;
esac
exit $status
