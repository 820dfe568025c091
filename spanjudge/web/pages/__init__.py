"""The UI's pages. They only read: every change goes through the API. Slow parts load as fragments, under /parts."""
