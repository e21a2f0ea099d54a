mod limits;
mod races;
mod tokens;
mod transcript;
