"""Text encoders behind one interface, their cache, and the ranking trainer."""
