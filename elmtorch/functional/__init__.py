"""Stateless numerical routines: basis functions, least-squares solvers, calibration and losses."""
