"""Checked memory."""
