"""The whole runtime in virtual time, from one seed. `docs/simulation.md` describes it."""
