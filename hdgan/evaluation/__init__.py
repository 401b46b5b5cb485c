"""Evaluation protocols, feature extraction, fitted evaluators and results."""
