"""The pool of rows to select from, and the files that go to annotators and come back."""
