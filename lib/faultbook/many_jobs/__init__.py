"""`faultbook jobs`: many jobs at once. `survey` is the entry. Triage imports `grouping`, which must stay light."""
