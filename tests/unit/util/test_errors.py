from loadbench.util.errors import unknown


def test_a_misspelt_name_gets_the_nearest_and_the_choices():
    error = unknown("colour", "GREN", ["red", "green"])
    assert str(error) == "unknown colour 'GREN'. Did you mean 'green'? Choose from: red, green."


def test_a_name_like_no_other_gets_no_guess():
    assert str(unknown("colour", "x", ["red"])) == "unknown colour 'x'. Choose from: red."


def test_a_long_list_is_cut_to_the_nearest_names():
    message = str(unknown("model", "net", [f"model{number}" for number in range(20)] + ["nets"]))
    listed = message.partition("The nearest of 21: ")[2].split(", ")
    assert listed[0] == "nets"
    assert len(listed) == 5
