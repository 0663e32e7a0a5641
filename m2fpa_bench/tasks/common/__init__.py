"""The base class of the tasks, and the scoring and reporting code that several of them share."""
