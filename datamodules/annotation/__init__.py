"""The pool of rows that active learning selects from, and the files that go to annotators and come back."""
