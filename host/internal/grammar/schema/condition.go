package schema

// parseCondition reads the keywords that make one schema depend on another, as a choice between
// the cases.
func (b *builder) parseCondition(n *node, v *value) error {
	switch v.name {
	case "if":
		return b.parseIf(n, v)
	case "dependencies", "dependentRequired", "dependentSchemas":
		if !v.isObject() {
			return v.errorf("must be an object")
		}
		for _, member := range v.members {
			present, err := b.dependent(member)
			if err != nil {
				return err
			}
			n.anyOf = append(n.anyOf, []*node{b.absence(member.name, anyType, n), present})
		}
	}
	return nil
}

// isConditional reports whether the schema v is part of a condition on an object. The properties
// that it names do not decide the object's order.
func (v *value) isConditional() bool {
	for ; v.parent != nil; v = v.parent {
		switch v.name {
		case "if", "then", "else", "dependencies", "dependentSchemas":
			if v.parent.name != "properties" {
				return true
			}
		}
	}
	return false
}

func (b *builder) parseIf(n *node, v *value) error {
	if n.source.byName["then"] == nil && n.source.byName["else"] == nil {
		return nil
	}
	condition, err := b.parse(v)
	if err != nil {
		return err
	}
	cases := []*node{b.all(v, condition), b.all(v, b.negation(condition))}
	for i, keyword := range []string{"then", "else"} {
		if source := n.source.byName[keyword]; source != nil {
			consequence, err := b.parse(source)
			if err != nil {
				return err
			}
			cases[i].allOf = append(cases[i].allOf, consequence)
		}
	}
	n.anyOf = append(n.anyOf, cases)
	return nil
}

// dependent returns the schema of the objects that have the property v, and all that it asks for.
func (b *builder) dependent(v *value) (n *node, err error) {
	n = b.newNode(v)
	if v.isArray() {
		n.required, err = v.names()
	} else {
		n.allOf = make([]*node, 1)
		n.allOf[0], err = b.parse(v)
	}
	n.types, n.required = object, append([]string{v.name}, n.required...)
	return n, err
}
