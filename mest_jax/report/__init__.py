"""Text, HTML and data-frame views of results. Nothing is computed here."""
