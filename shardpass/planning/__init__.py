"""The planners that make all communication. They return plans as data, and know nothing of ops."""
