package config

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/spf13/viper"

	"github.com/flotilla-kv/flotilla/internal/slicesx"
)

// Load returns the defaults, overridden by the file at path (if path is not
// empty), overridden by the environment.
func Load(path string) (Config, error) {
	c := Default()
	keys := c.keys()
	if err := checkVariables(keys, os.Environ()); err != nil {
		return Config{}, err
	}

	file := &yamlFile{keys: keys, lines: map[string]int{}}
	settings := viper.NewWithOptions(viper.WithDecoderRegistry(file))
	if path != "" {
		settings.SetConfigType("yaml")
		if err := readFile(settings, path); err != nil {
			return Config{}, err
		}
	} else if err := checkEtcdVariables(os.Environ()); err != nil {
		return Config{}, err
	}

	var problems []error
	for _, k := range keys {
		settings.MustBindEnv(k.name, k.variable())
		if !settings.IsSet(k.name) {
			continue
		}
		text, source := strings.TrimSpace(settings.GetString(k.name)), k.variable()
		inFile := os.Getenv(k.variable()) == ""
		if inFile {
			source = fmt.Sprintf("%s: line %d", path, file.lines[k.name])
		}
		if !k.set(text) {
			problems = append(problems, fmt.Errorf("%s: %s: expected %s, got %.200q", source, k.name, k.expected, text))
		} else if inFile && k.isPath && text != "" && !filepath.IsAbs(text) {
			// Relative to the file, so that the working directory cannot change which data is used.
			k.set(filepath.Join(filepath.Dir(path), text))
		}
	}
	if len(problems) > 0 {
		return Config{}, errors.Join(problems...)
	}
	if err := c.Resolve(); err != nil {
		if path != "" {
			err = fmt.Errorf("%s: %w", path, err)
		}
		return Config{}, err
	}
	return c, nil
}

func readFile(settings *viper.Viper, path string) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	// One byte over the limit lets the decoder see that there was more.
	err = settings.ReadConfig(io.LimitReader(f, maxFileSize+1))
	if parse, ok := errors.AsType[viper.ConfigParseError](err); ok {
		return fmt.Errorf("%s: %w", path, parse.Unwrap())
	}
	return err
}

// serviceLink matches what Kubernetes sets in every pod of a namespace that has
// a service named flotilla or flotilla-something.
var serviceLink = regexp.MustCompile(`^\w+_(SERVICE_(HOST|PORT\w*)=|PORT_\d+_(TCP|UDP|SCTP)\w*=|PORT=(tcp|udp|sctp)://)`)

func checkVariables(keys []key, environment []string) error {
	known := slicesx.Map(keys, key.variable)
	for _, assignment := range environment {
		name, _, _ := strings.Cut(assignment, "=")
		if strings.HasPrefix(name, envPrefix) && !serviceLink.MatchString(assignment) && !slices.Contains(known, name) {
			return fmt.Errorf("%s: unknown environment variable; expected one of %s", name, strings.Join(known, ", "))
		}
	}
	return nil
}
