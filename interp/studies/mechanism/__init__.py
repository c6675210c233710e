"""What does the carry's direction hold?"""
