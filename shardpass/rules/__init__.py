"""One rule an op, a file a family. Only the rules know op names."""
