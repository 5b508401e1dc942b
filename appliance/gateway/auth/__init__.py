"""Turns a secret's value into what a request carries: a header, a token, a signature, a certificate or cookies."""
