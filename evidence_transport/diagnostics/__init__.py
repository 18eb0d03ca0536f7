"""The operator registry, and the accuracy checks and benchmarks that run on its entries.

>>> results = et.diagnostics.bench_operator("composite", size="tiny", rays=100)
>>> results[0].contender, results[0].size
('reference', 'tiny, rays=100')
"""

from .benchmark import Result, bench_operator
from .registry import OPERATORS

__all__ = ["OPERATORS", "Result", "bench_operator"]
