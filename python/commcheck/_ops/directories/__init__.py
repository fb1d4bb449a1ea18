"""Directories that every rank has proved it shares."""
