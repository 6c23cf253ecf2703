"""Puts an estimate into sentences and panels."""
