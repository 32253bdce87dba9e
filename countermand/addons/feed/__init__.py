"""The feed of cancels, which lets workers stop a whole tree before the cancel has gone down it."""
