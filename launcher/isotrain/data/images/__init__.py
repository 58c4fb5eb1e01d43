"""Images in chats: their files, their places, and the model's processor."""
