"""The digest of exact bits. The name is plural because `samebits.fingerprint` is the function."""
