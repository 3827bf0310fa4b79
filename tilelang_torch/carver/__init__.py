"""TileLang's home for facts about the device."""
