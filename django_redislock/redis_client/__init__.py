"""Finding Redis servers and talking to them. Locks and beat share this."""
