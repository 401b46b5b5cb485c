layout: birds
