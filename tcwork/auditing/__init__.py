"""Verdicts, explanations and measured fixes for the user's own function or profiler trace."""
