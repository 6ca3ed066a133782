"""MRCE, other metrics, reliability flags and paired differences."""
