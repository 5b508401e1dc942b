"""Copies an appliance's data into one encrypted file, and back."""
