mod limits;
mod races;
mod terms;
mod tokens;
mod transcript;
