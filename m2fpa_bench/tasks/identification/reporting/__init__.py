"""The tables, charts and sentences of identification. They are created from results, and score nothing."""
