"""Servers, images and guests that several test folders share."""
