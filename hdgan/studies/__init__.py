"""Ablation studies: their definition, jobs, statistics and reports."""
