"""The objects that users hold. Their methods only hand over to the layers below."""
