"""Identities and priors that hold for any distribution."""
