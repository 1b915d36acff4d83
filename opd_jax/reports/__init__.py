"""The report and the token view."""
