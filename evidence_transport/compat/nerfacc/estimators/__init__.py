"""Transmittance estimators, which select the sample positions along rays."""
