"""The five questions, asked in the candidate's own process (docs/reference/kernels.md)."""
