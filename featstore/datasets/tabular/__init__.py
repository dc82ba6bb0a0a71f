"""Reading a user's own files of edges, features and labels, whose columns have to be guessed."""
