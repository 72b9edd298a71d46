"""The DCASE tasks: a reader, a recipe, a scorer and a submission writer each. This imports no torch."""

from .task_recipe import TaskRecipe, list_recipes, load_recipe

__all__ = ["TaskRecipe", "list_recipes", "load_recipe"]
