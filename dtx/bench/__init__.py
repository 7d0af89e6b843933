"""`dtx bench`: the speed of an expanded model beside that of its original."""
