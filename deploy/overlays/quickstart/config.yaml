podsPerRuntime: 1
