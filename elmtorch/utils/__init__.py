"""Utilities that know nothing about models or data: errors, files, imports, threads and devices."""
