package config

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/spf13/viper"
	"go.yaml.in/yaml/v3"
)

const (
	maxFileSize   = 256 << 10
	maxListLength = 256 // with YAML aliases, a small file could otherwise expand to a huge list
)

// yamlFile is viper's decoder for the config file. The stock decoder would turn `name: 007` into 7,
// let `Name` silently replace `name`, drop unknown keys that are empty, and forget line numbers.
// yamlFile yields each value as the text that the user wrote.
type yamlFile struct {
	keys  []key
	lines map[string]int // where each key or section was set
}

// Decoder implements viper.DecoderRegistry.
func (f *yamlFile) Decoder(string) (viper.Decoder, error) { return f, nil }

// Decode implements viper.Decoder.
func (f *yamlFile) Decode(content []byte, settings map[string]any) error {
	if len(content) > maxFileSize {
		return errors.New("expected a config file of at most 256KiB")
	}
	// Every document is read, so that a stray "---" hides no setting.
	decoder := yaml.NewDecoder(bytes.NewReader(content))
	for {
		var document yaml.Node
		if err := decoder.Decode(&document); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return fmt.Errorf("expected YAML in UTF-8, indented with spaces: %w", err)
		}
		if err := f.readSection("", document.Content[0], settings); err != nil {
			return err
		}
	}
}

// readSection reads the keys below prefix, which is empty or ends in a dot.
func (f *yamlFile) readSection(prefix string, section *yaml.Node, settings map[string]any) error {
	if isNull(section) {
		return nil
	}
	if section.Kind != yaml.MappingNode {
		return fmt.Errorf("line %d: expected `key: value` lines for %s", section.Line, f.namesBelow(prefix))
	}
	for pair := range slices.Chunk(section.Content, 2) {
		name, line, node := prefix+strings.ToLower(pair[0].Value), pair[0].Line, followAlias(pair[1])
		if first, repeated := f.lines[name]; repeated {
			return fmt.Errorf("line %d: %s: expected once, but already set on line %d", line, name, first)
		}
		f.lines[name] = line

		if i := slices.IndexFunc(f.keys, func(k key) bool { return k.name == name }); i >= 0 {
			text, ok := textOf(node, f.keys[i].isList)
			if !ok {
				return fmt.Errorf("line %d: %s: expected %s, got a section, or a list that does not fit", line, name, f.keys[i].expected)
			}
			settings[name] = text
		} else if f.namesBelow(name+".") == "" {
			return fmt.Errorf("line %d: unknown key %.200q; expected one of %s", line, name, f.namesBelow(prefix))
		} else if err := f.readSection(name+".", node, settings); err != nil {
			return err
		}
	}
	return nil
}

// namesBelow lists the keys and sections directly below prefix.
func (f *yamlFile) namesBelow(prefix string) string {
	var names []string
	for _, k := range f.keys {
		if rest, ok := strings.CutPrefix(k.name, prefix); ok {
			child, _, _ := strings.Cut(rest, ".")
			names = append(names, prefix+child)
		}
	}
	return strings.Join(slices.Compact(names), ", ")
}

func textOf(node *yaml.Node, mayBeList bool) (string, bool) {
	switch {
	case isNull(node):
		return "", true
	case node.Kind == yaml.SequenceNode && mayBeList:
		if len(node.Content) > maxListLength {
			return "", false
		}
		items := make([]string, len(node.Content))
		for i, item := range node.Content {
			var ok bool
			if items[i], ok = textOf(followAlias(item), false); !ok {
				return "", false
			}
		}
		return strings.Join(items, ","), true
	}
	return node.Value, node.Kind == yaml.ScalarNode
}

func followAlias(node *yaml.Node) *yaml.Node {
	if node.Kind == yaml.AliasNode {
		return node.Alias
	}
	return node
}

func isNull(node *yaml.Node) bool { return node.Kind == yaml.ScalarNode && node.Tag == "!!null" }
