"""The values that every layer shares: errors, element types, shapes, options and trees."""
