"""Top-level modules for child processes: `python -m evidence_transport.compat` puts this directory on their path."""
