"""Whether carrying over, random cuts and int8 pages cost any learning."""
