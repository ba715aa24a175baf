from strata._errors import ModelFileError
