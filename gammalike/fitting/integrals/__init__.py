"""Integrals of a likelihood over priors. They lie below `significance` because every source table reports them."""
