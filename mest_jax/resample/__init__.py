"""The bootstrap: weight schemes, replicate solving and intervals."""
