"""The trainer that every recipe shares. This file imports nothing, so that `config` loads without torch."""
