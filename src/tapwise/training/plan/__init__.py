"""Works out the memory that a recipe takes, from its models' configs."""
