package turn

import "slices"

// allowedTools returns the tools that the choice leaves to the model, in their order.
func (c ToolChoice) allowedTools(tools []Tool) ([]Tool, error) {
	if len(c.Allowed) == 0 {
		return tools, nil
	}
	allowed := slices.DeleteFunc(slices.Clone(tools), func(t Tool) bool { return !slices.Contains(c.Allowed, t.Name) })
	for _, name := range c.Allowed {
		if !slices.ContainsFunc(allowed, func(t Tool) bool { return t.Name == name }) {
			return nil, refuse("tool_choice", "allows the function %.80q, which is not in tools", name)
		}
	}
	return allowed, nil
}
