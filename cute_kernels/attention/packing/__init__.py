"""From a padded batch to packed tokens and back, with static shapes."""
