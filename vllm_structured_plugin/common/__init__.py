"""The small types that every other folder uses: options, constraints, errors and the vocabulary."""
